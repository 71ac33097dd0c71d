"""`cargo xtask bench`: the product through its API, beside the same engine driven by hand."""
