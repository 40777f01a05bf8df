# shardwise train --config examples/train.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  - {path: examples/sample-chat.jsonl, weight: 3}
  - {path: examples/sample-faq.csv, weight: 1}
out: runs/config
steps: 10
lora-rank: 16
eval-fraction: 0.2
eval-every: 5
