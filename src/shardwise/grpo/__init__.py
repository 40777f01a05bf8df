"""`shardwise grpo`: reinforcement learning from a reward function, on the loop of `shardwise train`."""
