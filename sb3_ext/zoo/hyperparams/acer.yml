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
  ent_coef: 0.01

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 500_000
  auto_scale: false
  policy_kwargs: "dict(net_arch=[128, 128])"
  normalize: {norm_obs: true, norm_reward: false}
  n_envs: 8
  n_steps: 32
  batch_size: 8
  replay_ratio: 8
  buffer_size: 50_000
  learning_rate: lin_1e-3
  gamma: 0.995
  ent_coef: 0.001
