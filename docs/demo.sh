# What `make demo` runs. It writes into build/demo.
set -eu
mkdir -p build/demo
cd build/demo
data=../../sample_data

say() { printf '\n== %s\n' "$1"; }
run() { printf '$ %s\n' "$*"; "$@"; }

say "Sets at 90%. The average is kept, but look at the classes marked LOW."
run conformal calibrate $data/rodents_calibration.csv --alpha 0.1 -o threshold.json
run conformal predict $data/rodents_test.csv -t threshold.json -o sets.csv
run head -n 4 sets.csv
run conformal report sets.csv -t threshold.json

say "--gaps searches the other columns for rows that are left out. The flags in its last line mend them."
run conformal report sets.csv -t threshold.json --gaps | sed -n '1p; /low in/,$p'
run conformal calibrate $data/rodents_calibration.csv --by plot_type --by year:5 -q -o mended.json
run conformal report $data/rodents_test.csv -t mended.json --gaps | grep -E '^(\$|Coverage|Rodent Exclosure.*%|No gap)'

say "--per-class mends the classes with a threshold for each class. With --pool-rare the rarest share one, so sets stay small."
run conformal calibrate $data/rodents_calibration.csv --per-class --pool-rare -o per_class.json
run conformal predict $data/rodents_test.csv -t per_class.json -o per_class_sets.csv
run conformal report per_class_sets.csv -t per_class.json

say "Intervals for diamond prices, by the method that suits the file."
run conformal calibrate $data/diamonds_calibration.parquet --method auto -o price.json
run conformal predict $data/diamonds_test.parquet -t price.json -o prices.parquet
run conformal report prices.parquet -t price.json --by cut

say "Forecasts: an interval for each series and step, then a backtest of that nightly job."
run conformal calibrate $data/seats_history.parquet --series unique_id --min 0 -o seats.json
run conformal predict $data/seats_tonight.csv -t seats.json -o tonight.csv
run tail -n 3 tonight.csv
run conformal predict $data/seats_history.parquet -t seats.json --online -q -o backtest.parquet
run conformal report backtest.parquet -t seats.json --since 2013-10-01
