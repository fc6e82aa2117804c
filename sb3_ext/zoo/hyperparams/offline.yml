# BC and OfflineDQN, whose steps are samples.
default:
  policy: MlpPolicy
  n_timesteps: 200_000

atari:
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 10_000_000
