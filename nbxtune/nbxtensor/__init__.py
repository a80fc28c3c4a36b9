"""Winners of neurobrix's own kernels, in the format that its engine loads."""
