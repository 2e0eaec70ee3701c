def is_saved_model(path):
    return path.is_dir()


def read_saved_model(path):
    raise NotImplementedError


def read_bytes(data, path):
    return None


def read_live(source):
    return None
