"""Triton's interpreter patches its language anew for each call of a kernel. Once is enough."""

import os

if os.environ.get("TRITON_INTERPRET"):  # so this is vLLM's environment
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()  # with nothing to restore

    interpreter._patch_lang = patch_once
