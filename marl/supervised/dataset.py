"""The tokenized conversations of a supervised run, and the samples of each of its steps."""

import functools
import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marl.config import Config
from marl.config.data import Sources
from marl.errors import UserError, suggest_name
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.records import Sample
from marl.supervised.encoding import EncodedConversation, encode_conversation
from marl.supervised.rows import ConversationRow, read_conversations


@dataclass(frozen=True)
class SupervisedDataset:
    """The training and evaluation conversations of the trained roles."""

    groups: list[list[EncodedConversation]]
    """The training conversations. A group has the same first prompt or `group` column, and is trained in one step."""
    eval_conversations: list[EncodedConversation]
    skipped_count: int
    """The number of training rows whose role is frozen or on an endpoint."""

    def compute_digests(self) -> dict[str, str]:
        """Return a digest of the training tokens and, if there are any, of the evaluation tokens, by setting."""
        digests = {"data.conversations": _hash_conversations(itertools.chain.from_iterable(self.groups))}
        if self.eval_conversations:
            digests["data.eval"] = _hash_conversations(self.eval_conversations)
        return digests

    def count_conversations(self) -> Counter[str]:
        """Return the number of training conversations of each role."""
        return Counter(conversation.role for group in self.groups for conversation in group)


def load_dataset(config: Config, tokenizers: Mapping[str, ChatTokenizer], eval_sources: Sources) -> SupervisedDataset:
    """Tokenize `data.conversations` and `eval_sources`. Group the former by first prompt, `train.episodes` at most.

    Shuffling single rows would spread those of one prompt over an epoch, where the prefix tree could not merge them.
    """
    encode_row = functools.partial(_encode_row, config=config, tokenizers=tokenizers)
    encoded_rows = list(read_conversations(config.data.conversations, encode_row))
    conversations_by_prompt = defaultdict(list)
    for conversation in filter(None, encoded_rows):
        prompt_digest = hashlib.blake2b(conversation.tokens[: conversation.targets[0]].tobytes()).digest()
        conversations_by_prompt[conversation.role, conversation.group or prompt_digest].append(conversation)
    if not conversations_by_prompt:
        raise UserError(f"No conversation has a trained role: {', '.join(config.trained_roles)}.")
    groups = [
        list(group)
        for conversations in conversations_by_prompt.values()
        for group in itertools.batched(conversations, config.train.episodes)
    ]
    eval_conversations = filter(None, read_conversations(eval_sources, encode_row, is_eval=True))
    limited_conversations = list(itertools.islice(eval_conversations, config.data.eval_limit))
    return SupervisedDataset(groups, limited_conversations, encoded_rows.count(None))


def build_samples(conversations: Sequence[EncodedConversation], config: Config) -> dict[str, list[Sample]]:
    """Return the samples by policy name, weighted so that each policy's loss is the mean over its trained tokens."""
    conversations_by_policy = defaultdict(list)
    for conversation in conversations:
        conversations_by_policy[config.roles[conversation.role].policy].append(conversation)
    samples = {}
    for name, policy_conversations in conversations_by_policy.items():
        weight = 1 / sum(len(conversation.targets) for conversation in policy_conversations)
        samples[name] = [_build_sample(conversation, weight) for conversation in policy_conversations]
    return samples


def _build_sample(conversation: EncodedConversation, weight: float) -> Sample:
    ones = np.ones(len(conversation.targets), np.float32)
    return Sample(
        role=conversation.role,
        tokens=conversation.tokens,
        targets=conversation.targets,
        logprobs=np.zeros_like(ones),
        temperatures=ones,
        advantages=ones,
        weights=weight * ones,
    )


def _encode_row(
    row: ConversationRow, config: Config, tokenizers: Mapping[str, ChatTokenizer]
) -> EncodedConversation | None:
    """Return the tokens of `row`, or None if its role is not trained."""
    role = row.role or _get_default_role(config)
    if role not in config.roles:
        hint = suggest_name(role, config.roles) or f" The roles are {', '.join(config.roles)}."
        raise UserError(f"the role {role!r:.60} is not under `roles`.{hint}")
    if role not in config.trained_roles:
        return None
    return encode_conversation(row, role, config.roles[role], tokenizers[role])


def _get_default_role(config: Config) -> str:
    """Return the role of a row that names none: the last trained role, unless the choice would select a policy."""
    roles = config.trained_roles
    if len({config.roles[role].policy for role in roles}) > 1:
        raise UserError(f"the row needs a `role`, because several policies are trained: one of {', '.join(roles)}.")
    return roles[-1]


def _hash_conversations(conversations: Iterable[EncodedConversation]) -> str:
    hasher = hashlib.blake2b(digest_size=8)
    for conversation in conversations:
        hasher.update(f"{conversation.role} {len(conversation.tokens)} {len(conversation.targets)}".encode())
        hasher.update(conversation.tokens.tobytes() + conversation.targets.tobytes())
    return hasher.hexdigest()
