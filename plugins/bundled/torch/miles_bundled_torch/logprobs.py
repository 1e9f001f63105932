"""Log-probs and entropies of response tokens, a micro-batch at a time."""

from bisect import bisect_left
from functools import partial
from itertools import compress

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from miles_bundled_torch.arithmetic import Work
from miles_bundled_torch.models import CausalModel
from miles_bundled_torch.prefix_tree import PrefixTree, pack
from miles_core import Config, TrainingSequence, prefix_key


class TokenScorer:
    def __init__(self, model: CausalModel, config: Config) -> None:
        self.model, self._settings, self._temperature = model, config.train, config.rollout.temperature
        self.work = Work()

    def micro_batches(self, sequences: list[TrainingSequence], indices: list[int]) -> list[list[int]]:
        if self.model.why_not_packable:
            return [[index] for index in indices]
        inputs, groups = [_input_of(sequences[i]) for i in indices], [sequences[i].group for i in indices]
        batches = pack(inputs, groups, self._settings.max_tokens, self._settings.micro_batch_size)
        return [[indices[place] for place in batch] for batch in batches]

    def score(self, sequences: list[TrainingSequence], with_entropy: bool) -> list[Tensor]:
        """Return each sequence's log-probs over its entropies: [2, response tokens], zero where masked, on the CPU."""
        scores = self.model.with_full_weights(partial(self._score, sequences, with_entropy)).cpu()
        return list(scores.split([len(sequence.mask) for sequence in sequences], 1))

    def _score(self, sequences: list[TrainingSequence], with_entropy: bool) -> Tensor:
        model = self.model
        if model.why_not_packable:
            length = len(sequences[0].response_ids)
            states, _ = model.own_forward(_input_of(sequences[0]), length, use_cache=False)
            predictors, spans = [list(range(length))], [(0, len(_input_of(sequences[0])))]
        else:
            tree = PrefixTree([_input_of(sequence) for sequence in sequences], model)
            states = model.hidden_states(tree.inputs, tree.positions, tree.attend)
            predictors = [path[len(s.prompt_ids) - 1 :] for s, path in zip(sequences, tree.paths, strict=True)]
            spans = tree.spans
        self.work.tokens += sum(stop - start for start, stop in spans)
        self.work.attended += sum((stop - start) * (stop + start + 1) // 2 for start, stop in spans)
        mask = torch.cat([sequence.mask for sequence in sequences])
        rows = list(compress((row for rows in predictors for row in rows), mask.tolist()))
        targets = list(compress((token for s in sequences for token in s.response_ids), mask.tolist()))
        scores = self._score_rows(states, rows, targets, with_entropy)
        return scores.new_zeros(2, len(mask)).index_copy(1, mask.nonzero()[:, 0].to(model.device), scores)

    def _score_rows(self, states: Tensor, rows: list[int], targets: list[int], with_entropy: bool) -> Tensor:
        """Each distinct row's logits are made once, and only one chunk of them is alive at a time.

        Only index_select is used on the way, because plain indexing sums its gradient in no fixed order.
        """
        model = self.model
        distinct, places = model.tensor(rows).unique(return_inverse=True)
        self.work.logit_rows += len(distinct)
        places, order = places.sort(stable=True)
        tokens, sorted_places = model.tensor(targets)[order], places.tolist()
        size = self._settings.logprob_chunk_size if self._settings.logprob_chunk_size > 0 else len(distinct)
        chunks = states.index_select(0, distinct).split(size)
        scores = []
        for index, chunk in enumerate(chunks):
            part = slice(bisect_left(sorted_places, index * size), bisect_left(sorted_places, (index + 1) * size))
            arguments = chunk, places[part] - index * size, tokens[part], with_entropy
            # The last chunk's backward pass comes first, so its logits need not be made again.
            if torch.is_grad_enabled() and index < len(chunks) - 1:
                scores.append(checkpoint(self._score_chunk, *arguments, use_reentrant=False, preserve_rng_state=False))
            else:
                scores.append(self._score_chunk(*arguments))
        return torch.cat(scores, 1).index_select(1, order.argsort())

    def _score_chunk(self, states: Tensor, rows: Tensor, tokens: Tensor, with_entropy: bool) -> Tensor:
        logits = states if self.model.why_not_packable else self.model.logits(states)
        # By a tensor, as the engine does: CUDA would multiply by a number's reciprocal.
        logprobs = self.model.log_softmax(
            logits if self._temperature == 1 else logits / logits.new_tensor([self._temperature])
        )
        chosen = logprobs.flatten().index_select(0, rows * logprobs.shape[1] + tokens)
        if not with_entropy:
            return torch.stack([chosen, torch.zeros_like(chosen)])
        # Some models rule tokens out with -inf, and 0 * -inf is NaN.
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
        return torch.stack([chosen, entropy.index_select(0, rows)])


class ValueScorer(TokenScorer):
    """It scores with a critic, whose one logit is a value that takes the place of the log-prob."""

    def _score_chunk(self, states: Tensor, rows: Tensor, tokens: Tensor, with_entropy: bool) -> Tensor:
        values = (states if self.model.why_not_packable else self.model.logits(states))[:, 0].index_select(0, rows)
        return torch.stack([values, torch.zeros_like(values)])


def _input_of(sequence: TrainingSequence) -> list[int]:
    """The last token predicts nothing."""
    return prefix_key(sequence.prompt_ids + sequence.response_ids, sequence.attachments)[:-1]
