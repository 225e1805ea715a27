"""What an episode itself says about its score, and showing the failures of its calls."""

import logging

from verl_like.agents.episode import Call, Episode
from verl_like.data.prompts import Prompt
from verl_like.rewards.outcome import Outcome

log = logging.getLogger(__name__)

MOST_SHOWN = 5  # different failures of one tool or interaction


class EpisodeOutcomes:
    def __init__(self) -> None:
        self._shown: dict[str, set[str]] = {}  # the details of failures, by the name of what failed
        self._notes: set[str] = set()  # that have been shown

    def of(self, prompt: Prompt, episode: Episode) -> Outcome | None:
        """None if the episode is to be scored like any response. Call it once for each episode."""
        for note in episode.notes:
            if note not in self._notes:
                self._notes.add(note)
                log.warning("%s", note)
        for call in episode.calls:
            if call.detail:
                self._show(prompt, call, broke_episode=call is episode.broken_by)
        broken_by = episode.broken_by
        if broken_by:  # any score would teach the model about an outage
            detail = f"the episode was cut short, because {broken_by.name} failed:\n{broken_by.detail}"
            return Outcome(failure="timeout" if broken_by.result == "timeout" else "error", detail=detail)
        if episode.reward is not None:
            return Outcome.of(episode.reward)
        return None

    def _show(self, prompt: Prompt, call: Call, broke_episode: bool) -> None:
        shown = self._shown.setdefault(call.name, set())
        if call.detail in shown or len(shown) >= MOST_SHOWN:
            return
        shown.add(call.detail)
        if broke_episode:
            consequence = "Such an episode gets no score, and is left out of training."
        elif call.of_interaction:
            consequence = "The episode had ended, and is scored."
        else:
            consequence = "The model is told the error, and its episode goes on."
        message = "%s failed on %s:\n%s\n%s Repeats are only counted, in tools/%s/%ss."
        log.warning(message, call.name, prompt.record, call.detail, consequence, call.name, call.result)
