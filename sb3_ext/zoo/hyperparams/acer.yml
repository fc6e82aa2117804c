default:
  policy: MlpPolicy
  n_timesteps: 200_000

atari:
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 10_000_000
  n_envs: 8
  buffer_size: 50_000
  learning_starts: 10_000
  learning_rate: lin_2.5e-4
