"""Operations on a whole stack of wrappers, including sub-envs and worker processes."""
