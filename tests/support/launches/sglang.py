"""The launch with images and a tool. Its tool stands in for verl's, and replies with an image."""

from support.agents import tool_file
from support.sglang import with_published_patches
from support.vision import tiny_vlm


def changes(config, folder, cleanups):
    tools = tool_file(folder, "support.camera.Camera", "calc_gsm8k_reward")
    return [
        f"actor_rollout_ref.model.path={with_published_patches(tiny_vlm(favoured='calls'))}",
        f"actor_rollout_ref.rollout.multi_turn.tool_config_path={tools}",
    ]
