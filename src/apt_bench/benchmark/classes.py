"""Class lists: unique ids in label order, which are synsets for ImageNet and else the user's names."""

from functools import cache

Classes = tuple[str, ...]


@cache
def imagenet_classes() -> Classes:
    from timm.data.imagenet_info import ImageNetInfo

    return tuple(ImageNetInfo().label_names())


def display_names(classes: Classes) -> list[str]:
    """Names for people. They need not be unique: ImageNet has two cranes."""
    if not set(classes) <= set(imagenet_classes()):
        return list(classes)
    from timm.data.imagenet_info import ImageNetInfo

    info = ImageNetInfo()
    return [info.label_name_to_description(synset).split(",")[0] for synset in classes]
