"""Each estimator, loss and aggregation as a plain loop over Python floats. Nothing here uses torch or the package.

Gradients are central differences. Where a formula stops the gradient, it reads `token.held`, a copy of the log-prob
that the differences leave alone.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean, stdev, variance


@dataclass
class Token:
    position: int  # in its response, observations included
    reward: float
    value: float
    advantage: float
    log_prob: float
    held: float
    old: float
    ref: float
    entropy: float
    sum_pi_squared: float
    rollout_weight: float
    selected: bool


@dataclass
class Response:
    tokens: list[Token]  # only those that are trained
    greedy_score: float
    extras: dict[str, float]
    group: list["Response"] = field(repr=False)  # with itself

    @property
    def reward(self):
        return sum(token.reward for token in self.tokens)

    @property
    def others(self):
        return [other for other in self.group if other is not self]


def clip(value, low, high):
    return min(max(value, low), high)


# Estimators: (responses, settings) to a list of advantages for each response.


def whitened(rows):
    values = [value for row in rows for value in row]
    mean = fmean(values)
    scale = math.sqrt(variance(values) + 1e-8)
    return [[(value - mean) / scale for value in row] for row in rows]


def on_each_token(response, advantage):
    return [advantage] * len(response.tokens)


def rewards_to_go(response, gamma=1.0):
    rewards = [token.reward for token in response.tokens]
    return [sum(gamma**delay * reward for delay, reward in enumerate(rewards[start:])) for start in range(len(rewards))]


def above_mean(response, reward_of=lambda response: response.reward):
    if not response.others:
        return reward_of(response)
    return reward_of(response) - fmean(map(reward_of, response.group))


def spread(response, settings, reward_of=lambda response: response.reward):
    if not settings.norm_adv_by_std_in_grpo:
        return 1.0
    if not response.others:
        return 1 + 1e-6
    return stdev(map(reward_of, response.group)) + 1e-6


def raw_gae(response, settings):
    """The sum over l of (gamma lambda)^l delta[t + l]."""
    values = [token.value for token in response.tokens] + [0.0]
    deltas = [token.reward + settings.gamma * values[t + 1] - values[t] for t, token in enumerate(response.tokens)]
    decay = settings.gamma * settings.lam
    return [sum(decay**delay * delta for delay, delta in enumerate(deltas[t:])) for t in range(len(deltas))]


def gae(responses, settings):
    return whitened([raw_gae(response, settings) for response in responses])


def grpo(responses, settings):
    return [on_each_token(response, above_mean(response) / spread(response, settings)) for response in responses]


def grpo_passk(responses, settings):
    rows = []
    for response in responses:
        best_other = max((other.reward for other in response.others), default=math.inf)
        lead = max(response.reward - best_other, 0)
        rows.append(on_each_token(response, lead / spread(response, settings)))
    return rows


def rloo(responses, settings):
    rows = []
    for response in responses:
        baseline = fmean(other.reward for other in response.others) if response.others else 0
        rows.append(on_each_token(response, response.reward - baseline))
    return rows


def rloo_vectorized(responses, settings):
    rows = zip(responses, rloo(responses, settings), strict=True)
    return [row if response.others else on_each_token(response, 0) for response, row in rows]


def reinforce_plus_plus(responses, settings):
    return whitened([rewards_to_go(response, settings.gamma) for response in responses])


def reinforce_plus_plus_baseline(responses, settings):
    return whitened([on_each_token(response, above_mean(response)) for response in responses])


def remax(responses, settings):
    return [[to_go - response.greedy_score for to_go in rewards_to_go(response)] for response in responses]


def opo(responses, settings):
    rows = []
    for response in responses:
        rewards = [member.reward for member in response.group]
        lengths = [len(member.tokens) for member in response.group]
        baseline = fmean(rewards, lengths) if response.others else 0
        rows.append(on_each_token(response, response.reward - baseline))
    return rows


def gpg_advantages(responses, settings):
    rewarded = sum(response.reward != 0 for response in responses)
    return [on_each_token(response, above_mean(response) * len(responses) / rewarded) for response in responses]


def gdpo(responses, settings):
    def part(response, key):
        def reward_of(member):
            return member.extras[key]

        return above_mean(response, reward_of) / spread(response, settings, reward_of)

    weights = dict(zip(settings.gdpo_reward_keys, settings.gdpo_reward_weights, strict=True))
    rows = []
    for response in responses:
        rows.append(on_each_token(response, sum(weight * part(response, key) for key, weight in weights.items())))
    return whitened(rows)


def token_baseline(responses, place_of):
    def by_place(response):
        """The reward-to-go at each place, and the squared norm of the logits' gradient up to it."""
        table = {}
        energy = 0.0
        for index, (token, to_go) in enumerate(zip(response.tokens, rewards_to_go(response), strict=True)):
            energy += (1 - 2 * math.exp(token.old) + token.sum_pi_squared) * token.rollout_weight**2
            table[place_of(index, token)] = to_go, energy
        return table

    rows = []
    for response in responses:
        tables = [by_place(member) for member in response.group]
        row = []
        for place, (to_go, _) in by_place(response).items():
            present = [table[place] for table in tables if place in table]
            baseline = fmean(*zip(*present, strict=True)) if len(present) > 1 else 0
            row.append(to_go - baseline)
        rows.append(row)
    return rows


ESTIMATORS = {
    "gae": gae,
    "grpo": grpo,
    "grpo_vectorized": grpo,
    "grpo_passk": grpo_passk,
    "rloo": rloo,
    "rloo_vectorized": rloo_vectorized,
    "reinforce_plus_plus": reinforce_plus_plus,
    "reinforce_plus_plus_baseline": reinforce_plus_plus_baseline,
    "remax": remax,
    "opo": opo,
    "gpg": gpg_advantages,
    "gdpo": gdpo,
    "optimal_token_baseline": lambda responses, _: token_baseline(responses, lambda index, token: token.position),
    "tir_optimal_token_baseline": lambda responses, _: token_baseline(responses, lambda index, token: index),
}


# Policy losses: (token, the trained tokens of its response, settings) to the token's loss.


def ppo_objective(ratio, advantage, settings):
    clipped = clip(ratio, 1 - settings.clip_ratio_low, 1 + settings.clip_ratio_high)
    return min(ratio * advantage, clipped * advantage)


def vanilla(token, tokens, settings):
    objective = ppo_objective(math.exp(token.log_prob - token.old), token.advantage, settings)
    if token.advantage < 0:
        objective = max(objective, settings.clip_ratio_c * token.advantage)
    return -objective


def gspo(token, tokens, settings):
    """The paper's token form: the response's ratio, with the gradient of this token alone."""
    response_ratio = math.prod(math.exp(other.held - other.old) for other in tokens) ** (1 / len(tokens))
    return -ppo_objective(response_ratio * math.exp(token.log_prob - token.held), token.advantage, settings)


def geo_mean(token, tokens, settings):
    product = 1.0
    for other in tokens:
        ratio = math.exp(other.log_prob - other.old)
        if other.advantage > 0:
            product *= min(ratio, math.exp(settings.clip_ratio_high))
        elif other.advantage < 0:
            product *= max(ratio, math.exp(-settings.clip_ratio_low))
    return -fmean(other.advantage for other in tokens) * product ** (1 / len(tokens))


def cispo(token, tokens, settings):
    weight = clip(math.exp(token.held - token.old), 1 - settings.clip_ratio_low, 1 + settings.clip_ratio_high)
    return -weight * token.advantage * token.log_prob


def sapo(token, tokens, settings):
    tau = settings.tau_pos if token.advantage > 0 else settings.tau_neg
    ratio = math.exp(token.log_prob - token.old)
    gate = 4 / tau / (1 + math.exp(-tau * (ratio - 1)))
    return -gate * token.advantage


def gpg_loss(token, tokens, settings):
    return -token.advantage * token.log_prob


def dro(token, tokens, settings):
    return -token.advantage * token.log_prob + settings.policy_loss.dro_beta / 2 * (token.log_prob - token.old) ** 2


def clip_cov(token, tokens, settings):
    if token.selected:
        return 0.0
    return -ppo_objective(math.exp(token.log_prob - token.old), token.advantage, settings)


def kl_cov(token, tokens, settings):
    loss = -token.advantage * math.exp(token.log_prob - token.old)
    if token.selected:
        loss += settings.policy_loss.ppo_kl_coef * abs(token.log_prob - token.old)
    return loss


def within_trust_region(token, settings, divergence):
    """A token loses its gradient if it has moved too far in the direction that its advantage asks for."""
    new = math.exp(token.held)
    old = math.exp(token.old)
    if token.advantage > 0 and new > old and divergence(old, new) > settings.clip_ratio_high:
        return 0.0
    if token.advantage < 0 and new < old and divergence(old, new) > settings.clip_ratio_low:
        return 0.0
    return -min(new / old, settings.clip_ratio_c) * token.advantage * token.log_prob


def dppo_tv(token, tokens, settings):
    return within_trust_region(token, settings, lambda p, q: abs(p - q))


def dppo_kl(token, tokens, settings):
    return within_trust_region(
        token, settings, lambda p, q: p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q))
    )


POLICY_LOSSES = {
    "vanilla": vanilla,
    "gspo": gspo,
    "geo_mean": geo_mean,
    "cispo": cispo,
    "sapo": sapo,
    "gpg": gpg_loss,
    "dro": dro,
    "clip_cov": clip_cov,
    "kl_cov": kl_cov,
    "dppo_tv": dppo_tv,
    "dppo_kl": dppo_kl,
}


# KL estimators, of the ratio r of the reference's probability to the policy's.

KL_ESTIMATORS = {
    "k1": lambda r: -math.log(r),
    "kl": lambda r: -math.log(r),
    "abs": lambda r: abs(math.log(r)),
    "k2": lambda r: math.log(r) ** 2 / 2,
    "mse": lambda r: math.log(r) ** 2 / 2,
    "k3": lambda r: min(r - 1 - math.log(r), 10),
    "low_var_kl": lambda r: min(r - 1 - math.log(r), 10),
}


def kl(token, kind):
    ratio = math.exp(token.ref - token.log_prob)
    if not kind.endswith("+"):
        return KL_ESTIMATORS[kind](ratio)
    held = math.exp(token.ref - token.held)
    return KL_ESTIMATORS[kind.removesuffix("+")](held) + KL_ESTIMATORS["k2"](ratio) - KL_ESTIMATORS["k2"](held)


# Aggregations: (a list of token losses for each response, the scale) to the loss.

AGGREGATIONS = {
    "token-mean": lambda rows, scale: sum(map(sum, rows)) / sum(map(len, rows)),
    "token-sum": lambda rows, scale: sum(map(sum, rows)),
    "seq-mean-token-sum": lambda rows, scale: fmean(map(sum, rows)),
    "seq-mean-token-mean": lambda rows, scale: fmean(map(fmean, rows)),
    "seq-mean-token-sum-norm": lambda rows, scale: fmean(map(sum, rows)) / scale,
}


def actor_loss(responses, settings):
    mode = settings.policy_loss.loss_mode

    def aggregated(loss_of, aggregation=settings.loss_agg_mode):
        rows = [[loss_of(token, response.tokens) for token in response.tokens] for response in responses]
        return AGGREGATIONS[aggregation](rows, settings.loss_scale_factor)

    def policy_loss(token, tokens):
        return token.rollout_weight * POLICY_LOSSES[mode](token, tokens, settings)

    loss = aggregated(policy_loss, "seq-mean-token-mean" if mode in ("geo_mean", "sapo") else settings.loss_agg_mode)
    loss -= settings.entropy_coeff * aggregated(lambda token, _: token.entropy)
    if settings.use_kl_loss:
        loss += settings.kl_loss_coef * aggregated(lambda token, _: kl(token, settings.kl_loss_type))
    return loss


def actor_gradient(responses, settings, step=1e-6):
    """By the log-prob of each trained token."""
    gradient = []
    for response in responses:
        for token in response.tokens:
            token.log_prob = token.held + step
            above = actor_loss(responses, settings)
            token.log_prob = token.held - step
            below = actor_loss(responses, settings)
            token.log_prob = token.held
            gradient.append((above - below) / (2 * step))
    return gradient
