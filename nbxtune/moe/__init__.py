"""The recipe for the fused mixture-of-experts kernels of vLLM and SGLang."""
