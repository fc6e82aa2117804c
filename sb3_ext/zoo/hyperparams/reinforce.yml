default:
  policy: MlpPolicy
  n_timesteps: 200_000

atari:
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 10_000_000
  learning_rate: lin_2.5e-4

Hopper-v5:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  auto_scale: false
  baseline: "optimal"
  n_episodes: 4
  normalize: {norm_obs: true, norm_reward: false}
  learning_rate: lin_2e-3
