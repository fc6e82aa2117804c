# Every tabular agent. A planner runs until it meets its tolerance, whatever the number of steps.
default:
  policy: TabularPolicy
  n_timesteps: 5_000_000
