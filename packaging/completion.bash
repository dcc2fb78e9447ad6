source <(paddock completion bash)
