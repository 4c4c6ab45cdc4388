# A mock of vivado, vitis_hls or v++, chosen by its first argument. It runs the real scripts, checks each command's
# options and files against what AMD's tools require, records it in $XILINX_MOCK/log, and writes reports in AMD's format
# with fixed values. Files in that directory set its options: version, slack, fail, silent, hang.
# It is Tcl 8.5, like Vivado 2022.2's interpreter.
set argv [lassign $argv program]
set mock_directory $env(XILINX_MOCK)

proc read_file {path} {set f [open $path]; set text [read $f]; close $f; return $text}
proc write_file {path text {mode w}} {file mkdir [file dirname $path]; set f [open $path $mode]; puts $f $text; close $f}
proc get_mock_option {name default} {expr {[file exists $::mock_directory/$name] ? [string trim [read_file $::mock_directory/$name]] : $default}}
proc record_call {args} {write_file $::mock_directory/log [string map {\n " "} [join [list $::program {*}$args] \t]] a}
proc compute_checksum {text} {exec cksum << $text}
proc get_argument {name words} {lindex $words [expr {[lsearch $words $name] + 1}]}

if {[lindex $argv 0] in {-version --version}} {
  puts "$program v[get_mock_option version 2024.2] (64-bit)\nSW Build 1234567 on Fri Nov 08 22:34:34 MST 2024"
  exit
}
record_call start {*}$argv
record_call environment {*}[array names env]
if {[get_mock_option hang 0]} {write_file $mock_directory/pid [exec sleep 600 &]; after 600000}
if {[get_mock_option silent 0]} exit

set read_files {}
set design ""
set cells {}

# The options that each command has in AMD's references, of those that the scripts may use.
foreach {command options} {
  add_files {-tb -cflags}  apply_bd_automation {-rule -config}  assign_bd_address {}  close_project {}
  connect_bd_intf_net {}  connect_bd_net {}  create_bd_cell {-type -vlnv}  create_bd_design {}
  create_clock {-period -name}  create_project {-force -part}  csim_design {}  csynth_design {}  current_fileset {}
  current_project {}  get_bd_cells {}  get_bd_intf_pins {}  get_bd_pins {}  get_files {}  get_ipdefs {}
  get_property {}  get_runs {}  ipx::associate_bus_interfaces {-busif -clock}  ipx::current_core {}
  ipx::package_project {-root_dir -vendor -library -taxonomy -import_files -set_current}  ipx::save_core {}
  ipx::update_checksums {}  launch_runs {-to_step}  make_wrapper {-files -import -fileset -top}
  open_project {-reset}  open_run {}  open_solution {-reset -flow_target}
  package_xo {-force -xo_path -kernel_name -ctrl_protocol -ip_directory}  read_checkpoint {-cell}  read_verilog {}
  read_xdc {-mode}  report_timing_summary {-file}  report_utilization {-file}  save_bd_design {}  set_part {}
  set_property {-dict}  set_top {}  synth_design {-top -part -mode -max_dsp -flatten_hierarchy}
  update_ip_catalog {}  validate_bd_design {}  wait_on_run {}  write_checkpoint {-force}  write_verilog {-force -mode}
} {
  namespace eval ipx {}
  interp alias {} $command {} run_command $command $options
}

proc run_command {command options args} {
  record_call $command {*}$args
  if {$command eq [get_mock_option fail none]} {error "\[Mock 1-1\] $command failed"}
  foreach word $args {
    if {[regexp {^-[a-z_]+$} $word] && $word ni $options} {error "$command has no option $word"}
  }
  if {[info procs do_$command] ne ""} {return [do_$command {*}$args]}
  return [lindex $args end]
}

proc do_read_verilog {files} {foreach file $files {append ::design [read_file $file]; lappend ::read_files $file}}
proc do_read_xdc {args} {
  regexp {^create_clock -period [0-9.]+ \[get_ports (\w+)\]} [read_file [lindex $args end]] -> port
  if {![regexp "input $port," [read_file module.v]]} {error "there is no port $port"}
}
proc do_add_files {args} {append ::design [read_file [lindex $args [expr {[lindex $args 0] eq "-tb"}]]]}
proc do_set_property {name value args} {
  if {$name eq "board_part" && [string match *ultra96v1* $value]} {error "there are no board files for $value"}
}
proc do_get_ipdefs {pattern} {string map {* 1.0} $pattern}
proc do_get_property {name object} {dict get {PROGRESS 100%} $name}
proc do_create_bd_cell {args} {lappend ::cells [lindex $args end]}
proc do_get_bd_cells {name} {if {$name ni $::cells} {error "there is no cell $name"}; return $name}
proc do_get_bd_pins {pin} {do_get_bd_cells [file dirname $pin]; return $pin}
proc do_get_bd_intf_pins {pin} {do_get_bd_pins $pin}

# Icarus elaborates what Vivado would, so a missing module, port or ROM fails.
proc do_synth_design {args} {
  set ::top [get_argument -top $args]
  exec iverilog -g2005 -s $::top -o elaborated {*}$::read_files 2>@1
  if {[regexp {ERROR|WARNING} [set output [exec vvp elaborated 2>@1]]]} {error $output}
  foreach rom [glob -nocomplain *.hex] {append ::design [read_file $rom]}
}
proc do_read_checkpoint {_ cell file} {
  if {![regexp " [file tail $cell] \\(" $::design]} {error "there is no cell $cell"}
  append ::design [read_file $file]
}
proc do_write_checkpoint {args} {write_file [lindex $args end] [compute_checksum $::design]}
proc do_write_verilog {args} {
  if {[get_argument -mode $args] ne "synth_stub"} {return [do_write_checkpoint {*}$args]}
  regexp {\(\n([^;()]*input a?clk[^;()]*)\);} [read_file module.v] -> ports
  write_file [lindex $args end] "module $::top ($ports); endmodule"
}
proc do_package_xo {args} {write_file [get_argument -xo_path $args] [read_file netlist.v]}
proc do_launch_runs {args} {
  write_file system/system.runs/impl_1/system_wrapper.bit "mock [read_file netlist.v]"
  write_file system/system.gen/sources_1/bd/system/hw_handoff/system.hwh <EDKSYSTEM/>
}
proc do_csynth_design {} {
  regexp {bitkiln_hls hls \((.*)\);} [read_file wrapper.v] -> connected
  foreach {_ port} [regexp -all -inline {\.(\w+)\(} $connected] {lappend ports "input $port"}
  write_file project/solution/syn/verilog/bitkiln_hls.v "module bitkiln_hls ([join $ports ,]); endmodule"
  write_file project/solution/syn/report/bitkiln_hls_csynth.xml {<profile><PerformanceEstimates>
    <SummaryOfTimingAnalysis><EstimatedClockPeriod>7.123</EstimatedClockPeriod></SummaryOfTimingAnalysis>
    <SummaryOfOverallLatency><Worst-caseLatency>undef</Worst-caseLatency><Interval-max>97</Interval-max>
    </SummaryOfOverallLatency></PerformanceEstimates></profile>}
}
proc do_report_utilization {_ file} {
  set site [expr {[regexp xc7 [read_file $::script]] ? "Slice" : "CLB"}]
  write_file $file "
|          Site Type         | Used | Fixed | Prohibited | Available | Util% |
| $site LUTs*                  | 1234 |     0 |          0 |     53200 |  2.32 |
|   LUT as Logic             | 1200 |     0 |          0 |     53200 |  2.26 |
| $site Registers              |  567 |     0 |          0 |    106400 |  0.53 |
| Block RAM Tile    |  3.5 |     0 |          0 |       140 |  2.50 |
| DSPs      |    2 |     0 |          0 |       220 |  0.91 |"
}
proc do_report_timing_summary {_ file} {
  write_file $file "| Design Timing Summary
    WNS(ns)      TNS(ns)  TNS Failing Endpoints  TNS Total Endpoints      WHS(ns)      THS(ns)
    -------      -------  ---------------------  -------------------      -------      -------
      [get_mock_option slack 2.500]        0.000                      0                 4321        0.021        0.000

Clock       Waveform(ns)       Period(ns)      Frequency(MHz)
-----       ------------       ----------      --------------
[expr {$::program eq "v++" ? "clk_kernel" : "clk_pl_0"}]    {0.000 5.250}      10.500          95.238"
}

if {$program eq "v++"} {
  foreach word $argv {
    if {[regexp {\.(xo|cpp|cfg)$} $word] && $word ne [get_argument --output $argv]} {append sources [read_file $word]}
  }
  write_file [get_argument --output $argv] [compute_checksum $sources]
  if {"--link" in $argv} {do_report_timing_summary - reports/link/imp/impl_1_hw_bb_locked_timing_summary_routed.rpt}
} elseif {[catch {source [set script [lindex $argv end]]} message]} {
  puts "ERROR: $message"
  exit 1
}
