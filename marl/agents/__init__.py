"""The API that workflows are written against: teams, agents, conversations and budgets."""
