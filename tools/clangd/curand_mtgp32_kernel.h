// Empty: clang's CUDA wrapper includes this header of cuRAND's, which is not installed.
