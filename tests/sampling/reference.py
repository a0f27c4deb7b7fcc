"""The order of processing in float64, short enough to be the sampler's specification."""

import numpy as np


def log_softmax(scores):
    gaps = scores - scores.max()
    return gaps - np.log(np.exp(gaps).sum())


def best_first(scores):
    return [i for i in np.argsort(-scores, kind="stable") if scores[i] > -np.inf]


def processed_logits(logits, params, prompt, output, drawable, end_ids):
    x = logits.astype(np.float64)
    x[drawable:] = -np.inf
    if params.allowed_token_ids:
        x[np.setdiff1d(np.arange(len(x)), params.allowed_token_ids)] = -np.inf
    for token, bias in (params.logit_bias or {}).items():
        x[token] += bias
    if len(output) < params.min_tokens:
        x[[*end_ids, *(params.stop_token_ids or ())]] = -np.inf
    for token in {*prompt, *output}:
        x[token] *= params.repetition_penalty ** (-1 if x[token] > 0 else 1)
    for token in set(output):
        x[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty
    if params.temperature == 0:
        return x

    x /= params.temperature
    kept = [i for i in best_first(x) if np.exp(x[i] - x.max()) >= params.min_p]
    kept = kept[: params.top_k or None]
    if params.top_p < 1:
        kept = kept[: np.searchsorted(np.exp(log_softmax(x[kept])).cumsum(), params.top_p) + 1]
    return np.where(np.isin(np.arange(len(x)), kept), x, -np.inf)
