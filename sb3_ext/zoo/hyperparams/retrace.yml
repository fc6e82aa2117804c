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

MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: 60_000
  policy_kwargs: "dict(net_arch=[128, 128])"
  # A policy that holds still for most of an episode swings the car; one that changes every step only jitters.
  train_freq: 128
  gradient_steps: 64
  learning_rate: lin_3e-3
  n_steps: 3
  exploration_fraction: 0.02
  exploration_final_eps: 0.02

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 50_000
  policy_kwargs: "dict(net_arch=[128, 128])"
  train_freq: 1
  learning_starts: 500
  target_update_interval: 50
  gamma: 0.985
  learning_rate: lin_2e-3
  n_steps: 3
  dueling: true
  exploration_final_eps: 0.05
  target_epsilon: 0

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 100_000
  policy_kwargs: "dict(net_arch=[128, 128])"
  train_freq: 2
  buffer_size: 50_000
  learning_rate: lin_1e-3
  gamma: 0.995
  n_steps: 4
  double: true
  dueling: true
  exploration_final_eps: 0.02
  target_epsilon: 0
