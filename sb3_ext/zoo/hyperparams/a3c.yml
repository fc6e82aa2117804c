default:
  policy: MlpPolicy
  n_timesteps: 200_000

# Each worker copies a plain env, so the frames are stacked inside it.
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
    - gymnasium.wrappers.ReshapeObservation: {shape: [84, 84]}
    - gymnasium.wrappers.FrameStackObservation: {stack_size: 4}
  policy: CnnPolicy
  n_timesteps: 10_000_000
  learning_rate: lin_7e-4
