"""The PPO and SFT steps, and the loop that runs either."""
