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

MinAtar/Breakout-v1:
  policy: CnnPolicy
  n_timesteps: 1_000_000
  auto_scale: false
  priority_beta: 0.4
  exploration_final_eps: 0
  n_envs: 4
  train_freq: 1
  batch_size: 32
  learning_rate: lin_5e-4
  learning_starts: 5000
  target_update_interval: 1000
  policy_kwargs: "dict(features_extractor_class=get_class_by_name('sb3_ext.SmallCNN'), net_arch=[128])"

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 50_000
  auto_scale: false
  priority_beta: 0.4
  exploration_fraction: 0.1
  policy_kwargs: "dict(net_arch=[128, 128])"
  train_freq: 2
  batch_size: 128
  learning_starts: 500
  target_update_interval: 100
  learning_rate: lin_2e-3
  n_steps: 3
  v_min: -100
  v_max: 0
  noisy: false
  exploration_final_eps: 0.03

MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: 60_000
  auto_scale: false
  priority_beta: 0.4
  exploration_final_eps: 0
  target_update_interval: 100
  learning_rate: lin_3e-3
  n_steps: 5
  v_min: -100
  v_max: 0

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 100_000
  auto_scale: false
  priority_beta: 0.4
  policy_kwargs: "dict(net_arch=[128, 128])"
  train_freq: 2
  buffer_size: 50_000
  target_update_interval: 100
  learning_rate: lin_2e-3
  gamma: 0.995
  n_steps: 10
  v_min: -200
  v_max: 200
  noisy: false
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
