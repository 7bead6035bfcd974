// Fits y = w x + b with libcurl (7.84 or later) and raw bytes, on a little-endian machine.
//
//     cc train.c -o train $(curl-config --cflags --libs) && ./train

#include <curl/curl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

enum { W, B, SIZE, POINTS = 5 };
static const float xs[POINTS] = {-2, -1, 0, 1, 2}, ys[POINTS] = {-8.2f, -4.9f, -2.1f, 1.3f, 3.9f};

static CURL *curl;
static char *reply;
static size_t reply_size;

static const char *header(const char *name, const char *otherwise) {
  struct curl_header *found;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &found) ? otherwise : found->value;
}

// Sends a request again until it is answered, leaving the body in `reply`, or else exits.
static void call(const char *method, const char *path, const char *type, void *body, long size) {
  char url[2048];
  const char *base = getenv("GRADWIRE_URL");
  snprintf(url, sizeof url, "%s/v1%s", base ? base : "http://127.0.0.1:8000", path);
  struct curl_slist *headers = curl_slist_append(NULL, type);
  curl_easy_setopt(curl, CURLOPT_URL, url);
  curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, method);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
  curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body);
  curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE, size);
  for (int pause_ms = 50;; pause_ms *= 2) {
    free(reply);
    FILE *stream = open_memstream(&reply, &reply_size);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, stream);
    CURLcode lost = curl_easy_perform(curl);
    fclose(stream);
    long status;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    // A DELETE that was resent finds the session gone.
    if (!lost && (status < 300 || (status == 404 && !strcmp(method, "DELETE")))) break;
    bool may_pass = lost || status == 408 || status == 429 || status >= 500;
    if (!may_pass || pause_ms > 60000) {
      fprintf(stderr, "%s %s: %s\n", method, path, lost ? curl_easy_strerror(lost) : reply);
      exit(1);
    }
    sleep(atoi(header("Retry-After", "0")) + pause_ms / 1000);
    usleep(pause_ms % 1000 * 1000);
  }
  curl_slist_free_all(headers);
}

int main(void) {
  const char *json = "Content-Type: application/json";
  const char *raw = "Content-Type: application/octet-stream";
  const char *token = getenv("GRADWIRE_TOKEN");
  curl = curl_easy_init();
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, 120L);
  if (token && *token) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token);
  }

  // With an id of our own, a creation that is sent twice makes one session.
  unsigned long long id;
  if (getentropy(&id, sizeof id)) return 1;
  // As a list, the shapes fix the order of the values in a raw body.
  char text[512];
  int length = snprintf(text, sizeof text,
      "{\"id\": \"c-%llx\", \"dtype\": \"float32\", \"params\": {\"w\": 0, \"b\": 0},"
      " \"shapes\": [{\"name\": \"w\", \"shape\": []}, {\"name\": \"b\", \"shape\": []}],"
      " \"optimizer\": {\"name\": \"momentum\", \"lr\": 0.2, \"momentum\": 0.3},"
      " \"ttl_seconds\": 3600}", id);
  call("POST", "/sessions", json, text, length);

  float params[SIZE] = {0}, values[SIZE];
  char stamp[65];
  const char *field = strstr(reply, "\"stamp\"");
  if (!field || sscanf(field, "\"stamp\" : \"%64[^\"]", stamp) != 1) return 1;
  int step = 0;
  for (;;) {
    float grads[SIZE] = {0};
    for (int i = 0; i < POINTS; i++) {
      float error = params[W] * xs[i] + params[B] - ys[i];
      grads[W] += 2 * error * xs[i] / POINTS;
      grads[B] += 2 * error / POINTS;
    }
    // Test before stepping: a reply's norm is that of the point which the step has left.
    if (grads[W] * grads[W] + grads[B] * grads[B] < 1e-4 * 1e-4) break;
    if (step >= 100) {
      fprintf(stderr, "Not converged after 100 steps.\n");
      return 1;
    }
    snprintf(text, sizeof text, "/sessions/c-%llx/step?step=%d&stamp=%s", id, step, stamp);
    call("POST", text, raw, grads, sizeof grads);
    if (reply_size != sizeof values) {
      fprintf(stderr, "The reply has %zu bytes, not %zu.\n", reply_size, sizeof values);
      return 1;
    }
    memcpy(values, reply, sizeof values);
    bool replace = !strcmp(header("Gradwire-Body", ""), "params");
    for (int i = 0; i < SIZE; i++) params[i] = replace ? values[i] : params[i] + values[i];
    step = atoi(header("Gradwire-Step", ""));
    snprintf(stamp, sizeof stamp, "%s", header("Gradwire-Stamp", ""));
  }

  snprintf(text, sizeof text, "/sessions/c-%llx", id);
  call("DELETE", text, json, "", 0);
  printf("{\"w\": %.17g, \"b\": %.17g, \"step\": %d}\n", params[W], params[B], step);
  curl_easy_cleanup(curl);
  free(reply);
}
