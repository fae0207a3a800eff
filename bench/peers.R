# Times one of R's solvers for bench/remote.py, which describes the exchange.
# Arguments: the solver, a file of doubles (y, then X by column), rows, columns, intercept (0 or 1).
args <- commandArgs(trailingOnly = TRUE)
n <- as.integer(args[3])
p <- as.integer(args[4])
intercept <- args[5] == "1"
values <- matrix(readBin(args[2], "double", n * (p + 1)), n)
y <- values[, 1]
X <- values[, -1, drop = FALSE]

if (args[1] == "r-lm") {
  frame <- data.frame(y = y, X)
  formula <- reformulate(names(frame)[-1], "y", intercept)
  fit <- function() lm(formula, frame)$coefficients
} else {
  if (intercept) X <- cbind(1, X)
  fit <- function() solve(t(X) %*% X) %*% t(X) %*% y
}

# system.time() rounds to a millisecond; this clock resolves a microsecond.
now <- function() .Internal(Sys.time())
reply <- function(numbers) {
  cat(sprintf("%.17g", ifelse(is.na(numbers), NaN, numbers)), "\n")
  flush(stdout())
}
time_one <- function(i) {
  start <- now()
  fit()
  now() - start
}

start <- now()
coefficients <- fit()
reply(c(now() - start, coefficients))
requests <- file("stdin", "r")
while (length(count <- readLines(requests, 1))) {
  reply(vapply(seq_len(as.integer(count)), time_one, 0))
}
