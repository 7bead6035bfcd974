# Fits y = w x + b with the packages curl and jsonlite.

url <- paste0(Sys.getenv("GRADWIRE_URL", "http://127.0.0.1:8000"), "/v1")
token <- Sys.getenv("GRADWIRE_TOKEN")

# jsonlite rounds to four decimals by default, which turns small gradients into zeros.
to_json <- function(value) jsonlite::toJSON(value, auto_unbox = TRUE, digits = NA)

# Sends a request again until it is answered or refused.
gradwire <- function(method, path, body = NULL) {
  handle <- curl::new_handle(customrequest = method, timeout = 120, followlocation = FALSE)
  if (!is.null(body)) curl::handle_setopt(handle, postfields = to_json(body))
  if (nzchar(token)) curl::handle_setheaders(handle, Authorization = paste("Bearer", token))
  for (pause in 0.05 * 2^(0:10)) {
    reply <- tryCatch(curl::curl_fetch_memory(paste0(url, path), handle), error = identity)
    if (inherits(reply, "error")) {
      failure <- conditionMessage(reply)
    } else {
      status <- reply$status_code
      # A DELETE that was resent finds the session gone.
      if (method == "DELETE" && status %in% c(204, 404)) return(invisible())
      if (status < 300) return(jsonlite::fromJSON(rawToChar(reply$content)))
      failure <- paste(status, rawToChar(reply$content))
      if (status < 500 && !status %in% c(408, 429)) break
      asked <- strtoi(curl::parse_headers_list(reply$headers)[["retry-after"]], 10)
      pause <- max(pause, asked, na.rm = TRUE) # A proxy may give a date.
    }
    Sys.sleep(pause)
  }
  stop(failure)
}

x <- -2:2
y <- c(-8.2, -4.9, -2.1, 1.3, 3.9)

# With an id of our own, a creation that is sent twice makes one session.
id <- paste(c("r-", sample(letters, 24, replace = TRUE)), collapse = "")
params <- list(w = 0, b = 0)
reply <- gradwire("POST", "/sessions", list(
  id = id,
  params = params,
  optimizer = list(name = "momentum", lr = 0.2, momentum = 0.3),
  ttl_seconds = 3600
))

repeat {
  error <- params$w * x + params$b - y
  grads <- list(w = mean(2 * error * x), b = mean(2 * error))
  # Test before stepping: a reply's grad_norm is that of the point which the step has left.
  if (sqrt(grads$w^2 + grads$b^2) < 1e-4) break
  if (reply$step >= 100) stop("Not converged after 100 steps.")
  reply <- gradwire("POST", paste0("/sessions/", id, "/step"), list(
    step = reply$step,
    stamp = reply$stamp,
    loss = mean(error^2),
    grads = grads
  ))
  if (is.null(reply$params)) {
    params <- Map(`+`, params, reply$deltas[names(params)])
  } else {
    params <- reply$params
  }
}

gradwire("DELETE", paste0("/sessions/", id))
writeLines(sprintf('{"w": %.17g, "b": %.17g, "step": %d}', params$w, params$b, reply$step))
