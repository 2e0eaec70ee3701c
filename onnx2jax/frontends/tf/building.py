def build(source, signature, replaced):
    raise NotImplementedError
