"""`sparsereel bench attention`: our kernels beside dense attention and other people's sparse kernels."""
