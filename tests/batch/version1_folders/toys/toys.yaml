stage_args:
  - name: packer
    stage_type: toys.py:pack
    engine_args: {greeting: "${oc.env:GREETING,hello}", api_key: an-old-key}
    runtime: {env: {STYLE: plain-and-short}}
