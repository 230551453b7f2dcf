# python -m rl_zoo3.train --algo ppo --env Pendulum-v1 --conf-file examples/zoo.yml
# python -m rl_zoo3.enjoy --algo ppo --env Pendulum-v1 --folder logs
Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 100000
  n_envs: 4
  n_steps: 256
  gamma: 0.9
  learning_rate: !!float 1e-3
  env_wrapper:
    - effectwrap.InterventionCurriculum:
        variables: [m, g]
  vec_env_wrapper:
    - effectwrap.sb3.VecControlledEffectBonus:
        scale: 1e-3
    - effectwrap.sb3.VecCausalRep:
        size: 8
  callback: effectwrap.sb3.EffectCallback
