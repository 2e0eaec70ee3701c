def write(source, path):
    raise NotImplementedError
