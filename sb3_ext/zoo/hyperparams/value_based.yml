# DQfD and the presets of Rainbow, each with its own default arguments.
default:
  policy: MlpPolicy
  n_timesteps: 100_000

atari:
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 10_000_000
  buffer_size: 100_000
  learning_starts: 20_000
  batch_size: 32
  target_update_interval: 8000
