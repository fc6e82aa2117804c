# SB3's side of the tuned results, where RL Zoo has no entry for the env. Each env here serves one peer.

# TRPO, with RL Zoo's tuned settings for the v4 envs.
Hopper-v5: &trpo
  policy: MlpPolicy
  n_timesteps: 1_000_000
  normalize: true
  n_envs: 2
  n_steps: 1024
  batch_size: 128
  gamma: 0.99
  gae_lambda: 0.95
  cg_max_steps: 25
  cg_damping: 0.1
  n_critic_updates: 20
  learning_rate: 1.0e-3
Walker2d-v5: *trpo
HalfCheetah-v5:
  <<: *trpo
  target_kl: 0.04

# DQN, with the network, batch and updates of Rainbow's entry, and MinAtar's own schedule of exploration.
MinAtar/Breakout-v1:
  policy: CnnPolicy
  n_timesteps: 1_000_000
  n_envs: 4
  train_freq: 1
  batch_size: 32
  learning_rate: lin_5e-4
  buffer_size: 100_000
  learning_starts: 5000
  target_update_interval: 1000
  exploration_fraction: 0.1
  exploration_final_eps: 0.1
  policy_kwargs: "dict(features_extractor_class=get_class_by_name('sb3_ext.SmallCNN'), net_arch=[128])"
