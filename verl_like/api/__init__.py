"""What `verl_like.train` and its like do, and what the commands share with them. Import the names from `verl_like`."""
