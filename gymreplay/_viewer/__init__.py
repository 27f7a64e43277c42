"""The web page of `gymreplay view`, and the files of `gymreplay video`.

`server` serves `static/` and the JSON of the `page_*` modules. The `video*` modules write videos.
Both read a dataset through `catalog` and `episode`.
"""
