default:
  policy: MlpPolicy
  n_timesteps: 200_000

atari:
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 10_000_000
  n_envs: 8
  n_steps: 128
  target_kl: 0.002
  learning_rate: 2.5e-4

Hopper-v5: &mujoco
  policy: MlpPolicy
  n_timesteps: 1_000_000
  auto_scale: false
  normalize: true
  gae_lambda: 0.95
  n_envs: 4
  n_steps: 512
  target_kl: lin_0.02

Walker2d-v5: &narrow
  <<: *mujoco
  policy_kwargs: "dict(log_std_init=-0.5)"

HalfCheetah-v5:
  <<: *narrow
  target_kl: lin_0.03
