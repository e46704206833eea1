# prompt -> speak ~chunks~> shout ----> join
# prompt -> make -> bump -> lap -> wait -^
#                            ^------/
stage_args:
  - name: speak
    stage_type: toys.py:speak
    # Random kills are no request's or worker's fault, so they must not use these up.
    runtime: &patient {max_retries: 1000, max_restarts: 1000}
  - name: shout
    stage_type: toys.py:Shout
    async_chunk: true
    runtime: &doubled {max_retries: 1000, max_restarts: 1000, num_replicas: 2}
    final_output: true
    final_output_type: text
  - name: make
    stage_type: toys.py:Make
    engine_input_source: []
    runtime: *doubled
  - name: bump
    stage_type: toys.py:bump
    runtime: *patient
  - name: join
    stage_type: toys.py:join
    engine_input_source: [shout, wait]
    runtime: *doubled
    final_output: true
    final_output_type: data
  - name: lap
    stage_type: toys.py:lap
    engine_input_source: bump
    runtime: *doubled
  - name: wait
    stage_type: toys.py:wait
    repeat: {from: lap, until: "toys.py:has_lapped", max_rounds: 3}
    runtime: *patient
