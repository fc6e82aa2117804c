"""A3C: the agent, its processes, and what keeps their envs in step with the user's."""
