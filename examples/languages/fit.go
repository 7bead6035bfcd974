// Fits two decays, y = a (p exp(-k1 t) + (1-p) exp(-k2 t)), with lbfgs, bounds and a stop.
//
//	go run fit.go
package main

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"math"
	"net/http"
	"os"
	"strconv"
	"time"
)

var (
	times    = []float64{0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16}
	measured = []float64{5, 3.86, 3.1, 2.14, 1.64, 1.41, 1.19, 1.04, 0.8, 0.64, 0.43, 0.3}
)

type (
	object = map[string]any
	values = map[string]float64
)

type reply struct {
	Step            int
	Stamp           string
	Deltas, Params  values
	Done, Converged bool
	Reason          string
}

// evaluate gives the sum of squared errors, and its gradient.
func evaluate(x values) (loss float64, grads values) {
	a, p := x["a"], x["p"]
	grads = values{}
	for i, t := range times {
		first, second := math.Exp(-x["k1"]*t), math.Exp(-x["k2"]*t)
		mixture := p*first + (1-p)*second
		residual := a*mixture - measured[i]
		loss += residual * residual
		grads["a"] += 2 * residual * mixture
		grads["p"] += 2 * residual * a * (first - second)
		grads["k1"] -= 2 * residual * a * p * t * first
		grads["k2"] -= 2 * residual * a * (1 - p) * t * second
	}
	return loss, grads
}

func main() {
	log.SetFlags(0)
	x := values{"a": 1, "p": 0.5, "k1": 3, "k2": 0.5}
	id := randomID() // With an id of our own, a creation that is sent twice makes one session.
	last := call("POST", "/sessions", object{
		"id":          id,
		"params":      x,
		"optimizer":   "lbfgs",
		"bounds":      object{"a": []any{0, nil}, "p": []any{0, 1}, "k*": []any{0, nil}},
		"stop":        object{"gtol": 1e-6, "max_steps": 200},
		"ttl_seconds": 3600,
	})
	for !last.Done {
		// The bounds keep both finite. If yours can overflow, send the loss as the string "NaN"
		// and no gradient, since json.Marshal refuses such floats.
		loss, grads := evaluate(x)
		step := object{"step": last.Step, "stamp": last.Stamp, "loss": loss, "grads": grads}
		last = call("POST", "/sessions/"+id+"/step", step)
		if last.Params != nil {
			x = last.Params
			continue
		}
		for name, delta := range last.Deltas {
			x[name] += delta
		}
	}
	call("DELETE", "/sessions/"+id, nil)

	// The last reply has led to the best point, even if the solver gave up.
	x["step"] = float64(last.Step)
	check(json.NewEncoder(os.Stdout).Encode(x))
	log.Print(last.Reason)
	if !last.Converged {
		os.Exit(1)
	}
}

// call sends a request again until it is answered, and exits if it is refused.
func call(method, path string, document object) (answer reply) {
	var body []byte
	if document != nil {
		var err error
		body, err = json.Marshal(document)
		check(err)
	}
	for pause := 50 * time.Millisecond; ; pause *= 2 {
		response, text, err := attempt(method, path, body)
		wait := pause
		if err == nil {
			status := response.StatusCode
			if method == "DELETE" && (status == 204 || status == 404) {
				return answer // One that was resent finds the session gone.
			}
			if status < 300 {
				check(json.Unmarshal(text, &answer))
				return answer
			}
			err = fmt.Errorf("%d %s", status, text)
			if status != 408 && status != 429 && status < 500 {
				log.Fatal(err)
			}
			if seconds, _ := strconv.Atoi(response.Header.Get("Retry-After")); seconds > 0 {
				wait = time.Duration(seconds) * time.Second
			}
		}
		if pause > time.Minute {
			log.Fatal(err)
		}
		time.Sleep(wait)
	}
}

var client = http.Client{
	Timeout: 2 * time.Minute,
	// Following a 301 would turn a POST into a GET.
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

func attempt(method, path string, body []byte) (*http.Response, []byte, error) {
	url := os.Getenv("GRADWIRE_URL")
	if url == "" {
		url = "http://127.0.0.1:8000"
	}
	request, err := http.NewRequest(method, url+"/v1"+path, bytes.NewReader(body))
	check(err)
	request.Header.Set("Content-Type", "application/json")
	if token := os.Getenv("GRADWIRE_TOKEN"); token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, nil, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body) // A reply can be lost halfway through its body too.
	return response, text, err
}

func randomID() string {
	var id [16]byte
	_, err := rand.Read(id[:])
	check(err)
	return fmt.Sprintf("%x", id)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
