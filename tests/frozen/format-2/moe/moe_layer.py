"""The host code of moe.yaml."""

from nbxtune.moe.layer import Layer

layer = Layer("vllm")
