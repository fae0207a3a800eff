# Writes answers.json: R's results on data.csv. Run in this folder: Rscript answers.R
suppressMessages({library(jsonlite); library(sandwich); library(splines)})
all_rows <- read.csv("data.csv", check.names = FALSE, encoding = "UTF-8")
all_rows$flag <- as.logical(all_rows$flag)
all_rows$big <- as.numeric(all_rows$big)  # R's own integers would overflow
d <- all_rows[1:60, ]
new <- all_rows[61:72, ]

formulas <- c(
  "y ~ x", "y ~ 1", "y ~ x + z - 1", "y ~ 0 + x", "y ~ -1 + g", "y ~ (x + z - 1)", "y ~ x - 1 + 1",
  "y ~ .", "y ~ . - g - holes", "log(y) ~ . + I(x^2) - class", "y ~ holes + g",
  "y ~ I(age^2)", "y ~ I(2*age^2)", "y ~ I(-x^2 + 2^-z)", "y ~ I(z^x^2/1e3)", "y ~ I(big*big) + big:age",
  "y ~ I(2*age %% 7) + I(age %/% 10)", "y ~ I((x+z)/2) + I(x*(z-.50))",
  "y ~ g", "y ~ flag", "y ~ 0 + flag", "y ~ factor(k)", "y ~ as.factor(k) + x",
  "y ~ factor(k, levels = c(10, 8, 6, 4))", "y ~ relevel(factor(g), ref = 'c')",
  "y ~ factor(h, levels=c('up','down'), labels=c('U','D'))", "y ~ ordered(k)", "y ~ ordered(firm)",
  "y ~ C(factor(g), contr.sum)*x", "y ~ C(factor(k), contr.helmert)", "y ~ C(factor(g), contr.SAS)",
  "y ~ g*h", "y ~ g:h", "y ~ 0 + g:h", "y ~ g:x", "y ~ x + g:x", "y ~ g/x", "y ~ g/h", "y ~ g/h/x",
  "y ~ 0 + g/x", "y ~ (g + h)/x", "y ~ g + x %in% g", "y ~ x %in% g", "y ~ z*x %in% h",
  "y ~ h:g + g", "y ~ 0 + x + g + h", "y ~ 0 + x:g + h", "y ~ x:z + x:g", "y ~ g*h*x - g:h:x",
  "y ~ (x + z + g)^2", "y ~ (x + z + h)^3 - x:z", "y ~ (x + z)*(g + flag)", "y ~ x^2", "y ~ x*x",
  "y ~ poly(x, 2)", "y ~ poly(z, 1)", "y ~ poly(big, degree = 5)", "y ~ poly(z, 3, raw = TRUE)",
  "y ~ poly(x, 2)*g", "y ~ poly(x, 2):poly(z, 2)", "holes ~ poly(log(z), 3)",
  "y ~ scale(x) + scale(z, scale = FALSE) + scale(age, center = FALSE)", "y ~ scale(holes)",
  "y ~ bs(z, df = 5)", "y ~ bs(z, knots = c(3, 6), degree = 2)", "y ~ ns(z, 4)", "y ~ ns(z, df = 1)",
  "y ~ ns(x, knots = c(-0.5, 0.5), Boundary.knots = c(-1, 1))",
  "y ~ x + offset(z)", "y ~ g + offset(2*x) + offset(log(z))",
  "y - z ~ x", "y^2 ~ x", "1/y ~ x", "y + z ~ x", "flag ~ x", "I(y > 14) ~ x",
  "y ~ I(x > 0) + I(g == 'a')", "y ~ I(x > 0 & z < 5 | !flag)", "y ~ I(holes > 0 & x > 0)",
  "y ~ I(g %in% c('a', 'b')) + I(k %in% 4:6)", "y ~ is.na(holes)", "y ~ I(x*(z > 5))",
  "y ~ ifelse(x > 0, z, 0) + ifelse(z > 5, 'hi', 'lo')", "y ~ as.numeric(flag)",
  "y ~ log(z, 2) + sqrt(age) + abs(x) + exp(x) + pmax(x, 0) + sin(2*pi*z) + round(z)",
  "y ~ cut(age, c(0, 35, 60, Inf))", "y ~ cut(k, c(4, 6, 10), right = FALSE, include.lowest = TRUE)",
  "y ~ Sepal.Length + `my var` + größe + `print(1)` + class",
  "y ~ log(Sepal.Length) + I(`my var`^2) + g:`print(1)` + I(class^2)",
  "y ~ (x > 0)*z", "y ~ (g == 'a') + (log(z) >= 1 & !flag) + x", "y ~ ((x > 0) + (z < 5))^2",
  "y ~ ((x > 0) != (z < 5)) + I((x > 1)*z)", "y ~ as.character(k)", "y ~ relevel(factor(k), 4)",
  "y ~ factor(k, labels = c('d', 'c', 'b', 'a'))*x", "y ~ C(factor(g), 'contr.sum')",
  "y ~ relevel(factor(g, labels = c('U', 'V', 'W')), 'V')", "y ~ droplevels(factor(g))",
  "y ~ relevel(factor(k, levels = c(2, 10, 8, 6, 4)), 3)",
  "y ~ x + I(2*x) + z", "y ~ g + I(g == 'b') + x")

brief <- function(f) {
  m <- lm(as.formula(f), d)
  list(formula = f, names = I(names(coef(m))), coef = I(unname(coef(m))),
       stderr = I(unname(sqrt(diag(vcov(m))))), dropped = length(m$na.action),
       predicted = unname(suppressWarnings(predict(m, new))))
}

thorough <- function(f, weights = NULL) {
  d$.w <- if (is.null(weights)) 1 else d[[weights]]
  m <- lm(as.formula(f), d, weights = .w)
  s <- summary(m)
  # sandwich counts rows of zero weight, so it is given the same fit without them.
  used <- d[d$.w > 0, ]
  positive <- lm(as.formula(f), used, weights = .w)
  firm <- used[rownames(model.frame(positive)), "firm"]
  errors <- function(v) I(unname(sqrt(diag(v))))
  interval <- function(kind) unname(suppressWarnings(predict(m, new, interval = kind, level = 0.9)))
  h <- hatvalues(positive)
  list(formula = f, weights = weights, table = unname(coef(s)), conf_int = unname(confint(m)),
       sigma = s$sigma, r2 = s$r.squared, adj_r2 = s$adj.r.squared, df_resid = m$df.residual,
       f = unname(s$fstatistic[1]),
       f_p = unname(pf(s$fstatistic[1], s$fstatistic[2], s$fstatistic[3], lower.tail = FALSE)),
       loglik = as.numeric(logLik(m)), aic = AIC(m), bic = BIC(m),
       fitted = unname(fitted(m)), residuals = unname(resid(m)), leverage = unname(h),
       standardized = unname(rstandard(positive)), cooks = unname(cooks.distance(positive)),
       loo_mse = weighted.mean((resid(positive) / (1 - h))^2, weights(positive)),
       robust = sapply(paste0("HC", 0:3), function(k) errors(vcovHC(positive, k)), simplify = FALSE),
       clustered = sapply(paste0("HC", 0:1), simplify = FALSE,
                          function(k) errors(vcovCL(positive, cluster = firm, type = k))),
       confidence = interval("confidence"), prediction = interval("prediction"),
       sequential = list(terms = rownames(anova(m)), table = unname(as.matrix(anova(m)))))
}

nested <- c("y ~ 1", "y ~ x", "y ~ x + g", "y ~ x*g + z")
several <- lm(cbind(y, z) ~ x + g, d)
write_json(list(
  r_version = R.version.string,
  brief = lapply(formulas, brief),
  thorough = list(
    thorough("y ~ x"), thorough("y ~ x*g + poly(z, 2)"), thorough("y ~ 0 + x + z"),
    thorough("y ~ holes + g", "w"), thorough("y ~ x + z + h", "w0"), thorough("y ~ 0 + g + x", "w"),
    thorough("y ~ x + I(2*x) + z")),
  nested = list(formulas = nested,
                table = unname(as.matrix(do.call(anova, lapply(nested, lm, data = d))))),
  several = list(coef = unname(coef(several)), predicted = unname(predict(several, new))),
  # R recomputes these on new rows, so only the fit is comparable.
  summaries = brief("y ~ I((x - mean(x))/sd(x)) + I(z > median(z)) + I(age/max(age))")
), "answers.json", auto_unbox = TRUE, digits = NA, na = "null", null = "null")
