"""Train teams of LLM agents by reinforcement learning on Ray."""

from marl.agents.budget import Budget, OutOfBudget
from marl.agents.endpoint import Endpoint
from marl.agents.team import Agent, Team
from marl.api.cluster import job, jobs, scale, status, submit
from marl.api.curation import data_curate, data_refine
from marl.api.data import data_show, index, search
from marl.api.doctor import doctor
from marl.api.evaluation import ask, compare, eval, score
from marl.api.export import export
from marl.api.serving import serve, view
from marl.api.training import sft, train
from marl.api.training_result import Trained
from marl.config import Config
from marl.errors import BadCall, ContextFull, Outage, UserError
from marl.inference.messages import Message
from marl.plugins.signatures import Role
from marl.records import Episode, ParsedToolCall, Passage, Task, ToolCall, Turn
from marl.rewards import exact_match, f1

__all__ = [
    "Agent",
    "BadCall",
    "Budget",
    "Config",
    "ContextFull",
    "Endpoint",
    "Episode",
    "Message",
    "OutOfBudget",
    "Outage",
    "ParsedToolCall",
    "Passage",
    "Role",
    "Task",
    "Team",
    "ToolCall",
    "Trained",
    "Turn",
    "UserError",
    "ask",
    "compare",
    "data_curate",
    "data_refine",
    "data_show",
    "doctor",
    "eval",
    "exact_match",
    "export",
    "f1",
    "index",
    "job",
    "jobs",
    "scale",
    "score",
    "search",
    "serve",
    "sft",
    "status",
    "submit",
    "train",
    "view",
]
