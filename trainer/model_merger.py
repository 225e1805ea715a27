from verl_like.trainer.cli import run_command
from verl_like.trainer.model_merger import main

if __name__ == "__main__":
    run_command(main)
