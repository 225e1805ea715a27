from verl_like.commands.cli import run_command
from verl_like.commands.self_check import main

if __name__ == "__main__":
    run_command(main)
