ASAN_OPTIONS=exitcode=0 ./leak 2> run/report
cat run/report >&2
grep SUMMARY run/report
