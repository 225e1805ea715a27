from verl_like.commands.cli import run_command
from verl_like.commands.model_merger import main

if __name__ == "__main__":
    run_command(main)
