"""What is built on `rewrite`: reports, new backward rules, and the only uses of autodiff."""
