# Set the variable BITKILN_SOURCE to where pip finds bitkiln, such as git+https://HOST/bitkiln.git@COMMIT.
# To publish to the shared store of bitkiln.yaml, set the secrets below too.
name: bitkiln nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: bitkiln-nightly

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - name: Install bitkiln
        env:
          BITKILN_SOURCE: ${{ vars.BITKILN_SOURCE }}
        run: pip install "bitkiln[fpga,firmware,shared] @ ${BITKILN_SOURCE:?is not set}"
      - uses: actions/cache/restore@v6
        with:
          path: &cached_paths |
            ~/.cache/bitkiln
            ~/.cache/bitkiln-tools
            ~/.cache/YoWASP
            artifacts/summary/history.json
          key: bitkiln-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: bitkiln-
      - name: Build
        env:
          BITKILN_CACHE_SIZE: 2 GB
          BITKILN_SIGNING_KEY: ${{ secrets.BITKILN_SIGNING_KEY }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        run: doit
      - name: Summarize
        if: ${{ !cancelled() }}
        run: bitkiln summary >>"$GITHUB_STEP_SUMMARY"
      - name: Exclude the user's data from the cache
        if: ${{ !cancelled() }}
        run: rm -rf ~/.cache/bitkiln/v1/blobs/private
      - uses: actions/cache/save@v6
        if: ${{ !cancelled() }}
        with:
          path: *cached_paths
          key: bitkiln-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: bitkiln-summary
          path: |
            artifacts/summary
            artifacts/*/sweep
      - uses: actions/upload-artifact@v7
        with:
          name: bitkiln
          path: |
            artifacts/summary
            artifacts/*/bitfile
            artifacts/*/firmware
            artifacts/*/sweep
