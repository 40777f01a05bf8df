"""The trainer's side of generating on vLLM servers. docs/rollout-servers.md is the guide."""
