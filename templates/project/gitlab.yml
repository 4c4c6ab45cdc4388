# Add a pipeline schedule, and set the variable BITKILN_SOURCE to where pip finds bitkiln, such as
# git+https://HOST/bitkiln.git@COMMIT. To publish to the shared store of bitkiln.yaml, add BITKILN_SIGNING_KEY,
# AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY as protected variables.
bitkiln:
  image: python:3.14
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule" || $CI_PIPELINE_SOURCE == "web"
  resource_group: bitkiln-nightly
  variables:
    XDG_CACHE_HOME: $CI_PROJECT_DIR/.cache
    BITKILN_CACHE_SIZE: 2 GB
  cache:
    key: bitkiln
    when: always
    paths:
      - .cache
      - artifacts/summary/history.json
  script:
    - pip install "bitkiln[fpga,firmware,shared] @ ${BITKILN_SOURCE:?is not set}"
    - doit
  after_script:
    - rm -rf .cache/bitkiln/v1/blobs/private  # excludes the user's data from the cache
    - bitkiln summary
  artifacts:
    when: on_success  # GitLab uploads `reports` after a failure too
    paths:
      - artifacts/summary
      - artifacts/*/bitfile
      - artifacts/*/firmware
      - artifacts/*/sweep
    reports:
      junit: artifacts/summary/junit.xml
