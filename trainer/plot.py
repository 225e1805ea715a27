from verl_like.trainer.cli import run_command
from verl_like.trainer.plot import main

if __name__ == "__main__":
    run_command(main)
